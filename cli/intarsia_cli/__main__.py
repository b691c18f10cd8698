from intarsia_cli.main import main

main()
