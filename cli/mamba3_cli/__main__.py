from mamba3_cli import main

main()
