from bench.rig.rates import main

main()
