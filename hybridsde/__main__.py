from hybridsde.cli.main import main

raise SystemExit(main())
