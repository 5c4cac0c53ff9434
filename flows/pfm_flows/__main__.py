from pfm_flows.cli import main

main()
