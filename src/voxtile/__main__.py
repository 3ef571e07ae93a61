from voxtile.cli.main import main

raise SystemExit(main())
