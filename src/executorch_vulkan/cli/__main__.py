import sys

from executorch_vulkan.cli import main

sys.exit(main())
