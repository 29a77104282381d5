from warmline.cli.main import main

main()
