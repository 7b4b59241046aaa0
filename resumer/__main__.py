from resumer.cli.main import main

raise SystemExit(main())
