"""`doctor` with values: each native path really is compared with the emulation."""

from support.small import narrowcast


def test_every_native_path_of_an_h100_passes_its_check():
    done = narrowcast("doctor", "--json")
    checks = {check["name"]: check for check in done.json["checks"]}
    assert [check for check in checks.values() if not check["ok"]] == []
    assert {"fp8_delayed linear", "fp8_blockwise experts", "packed_fp4 at head_dim 256"} <= set(checks)
    assert done.status == 0
