#!/usr/bin/env python3
from zerocore.launcher.export import zero_to_fp32

raise SystemExit(zero_to_fp32())
