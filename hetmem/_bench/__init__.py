"""The benchmark harness, behind `hetmem.bench` and the commands `compare`, `gate` and `report`."""
