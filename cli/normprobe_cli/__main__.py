from normprobe_cli.app import main

main()
