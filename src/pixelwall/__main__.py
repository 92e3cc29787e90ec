from pixelwall.cli.app import main

main()
