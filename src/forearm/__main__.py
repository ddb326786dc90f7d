from forearm.cli import main

main()
