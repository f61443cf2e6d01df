from torchtd.cli import main

main()
