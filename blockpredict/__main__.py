from blockpredict.cli import main

main()
