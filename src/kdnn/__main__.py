from kdnn.cli import main

main()
