from fastladder.cli.main import main

main()
