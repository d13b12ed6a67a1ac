import os
import pickle
from multiprocessing.connection import Client

import pytest

from baton.launch.supervision._lifeline import Lifelines, open_host_memory, report_to_host


def test_a_member_reports_with_no_access_to_its_hosts_folder():
    ticket, arrival = Lifelines(None).expect(lambda: "decode-0", None)
    connection, log, _ = report_to_host(ticket)
    os.close(log)
    assert ticket.address.startswith("\0")
    assert arrival.result(60).process.pid == os.getpid()
    connection.close()


def test_members_with_the_key_get_the_same_memory_for_a_name_and_it_outlives_them():
    ticket = Lifelines(None).memory_ticket
    with open(open_host_memory(ticket, "one"), "wb") as file:
        file.write(b"packed")
    for name, content in ("one", b"packed"), ("other", b""):
        with open(open_host_memory(ticket, name), "rb") as file:
            assert os.pread(file.fileno(), 100, 0) == content
    with pytest.raises(ConnectionError):
        open_host_memory(ticket._replace(key="wrong"), "one")


@pytest.mark.parametrize("greeting", [b"wrong 1", b"x" * 1000, pickle.dumps(("key", 1))], ids=["key", "size", "form"])
def test_a_process_without_the_key_is_turned_away(greeting):
    ticket, arrival = Lifelines(None).expect(lambda: "decode-0", None)
    with Client(ticket.address, "AF_UNIX") as connection:
        connection.send_bytes(greeting)
        with pytest.raises((EOFError, ConnectionError)):
            connection.recv_bytes()
    assert not arrival.done()
