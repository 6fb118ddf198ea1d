from tfexport.cli.app import main

main()
