from meshwright.cli.entry import main

main()
