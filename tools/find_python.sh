#!/bin/sh
# Print the interpreter that .python-version names if one on the PATH runs, and else python3.
set -fu
checkout=$(dirname "$0")/..
name=python$(cat "$checkout/.python-version")

get_executable() {
    "$1" -c 'import sys; print(sys.executable)' 2>/dev/null
}

# Each candidate is run: a pyenv shim is on the PATH even for a version that it cannot start.
IFS=:
for directory in $PATH; do
    get_executable "$directory/$name" && exit
done
# Outside the checkout, where pyenv's python3 would ask for that same missing version.
(cd / && get_executable python3) || echo python3
