"""Python imports this as it starts, so the mock reaches every process of a rehearsal, ranks included."""

import mockgpu

mockgpu.install()
