from meshwright.cli.main import main

main()
