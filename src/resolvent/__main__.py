from resolvent.cli.app import main

main()
