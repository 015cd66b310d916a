import sys

from jaxrl_tabular.cli.main import main

sys.exit(main())
