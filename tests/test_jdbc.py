"""Postgres's JDBC driver, whose jar `JDBC_JAR` names."""

import os
import subprocess
from pathlib import Path

import pytest


@pytest.mark.skipif("JDBC_JAR" not in os.environ, reason="there is no driver")
@pytest.mark.parametrize("zone", ["UTC", "America/New_York"])
def test_a_java_program_writes_reads_and_browses(server, zone):
    java = ["java", f"-Duser.timezone={zone}", "-cp", os.environ["JDBC_JAR"]]
    address = f"jdbc:postgresql://127.0.0.1:{server.pg}/thence"
    printed = subprocess.check_output([*java, Path(__file__).with_name("Jdbc.java"), address])
    assert [line.strip() for line in printed.decode().splitlines()] == [
        "inserted: 8",
        "row: 0.00 2024-06-01T09:30 0.0",
        "row: 8.75 2024-06-08T09:30 3.5",
        "paged: 0 1 2 3 4 5 6 7",
        "error: 42703",
        "error: 57014",
        "catalogs: thence",
        "schemas: public",
        "tables: ads",
        "columns: id int4 NO name text YES cost numeric YES ts timestamp YES",
        "keys:",
        "references:",
        "indexes: by_name name",
        "identifier:",
        "functions: twice",
        "procedures:",
        "types:",
        "type names: true",
        "list: [1, 2] numeric",
    ]
