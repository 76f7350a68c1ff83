from bench.pipeline.latency import main

main()
