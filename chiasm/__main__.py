from chiasm.cli.main import main

main()
