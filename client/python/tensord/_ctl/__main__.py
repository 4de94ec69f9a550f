import sys

from tensord._ctl import main

sys.exit(main())
