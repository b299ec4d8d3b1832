from types import SimpleNamespace

import torch

from hardware.distributed.collectives import card_id


def test_cards_without_a_uuid_and_partitions_of_one_card_are_told_apart(monkeypatch):
    cards = [
        SimpleNamespace(uuid=uuid, pci_domain_id=0, pci_bus_id=bus, pci_device_id=0)
        for uuid, bus in [("0", 0x05), ("0", 0x15), ("a", 0x65), ("b", 0x65), ("b", 0x65)]
    ]
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: cards[device.index])
    *different, again = (card_id(torch.device("cuda", index)) for index in range(len(cards)))
    assert len(set(different)) == 4 and again == different[-1]
