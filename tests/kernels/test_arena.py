import mmap

import torch

from seriatim.kernels.cpu import arena


def test_tensors_keep_their_own_values_across_slabs(monkeypatch):
    monkeypatch.setattr(arena, "_SLAB_BYTES", 4096)
    memory = arena.Arena()
    kinds = [((3, 7), torch.bfloat16), ((250,), torch.float32), ((1,), torch.uint8), ((40, 50), torch.int32)]
    tensors = [memory.empty(*shape, dtype=dtype).fill_(i) for i, (shape, dtype) in enumerate(kinds * 9)]
    del memory
    assert [(each.shape, each.dtype) for each in tensors] == kinds * 9
    assert [each.unique().tolist() for each in tensors] == [[i] for i in range(36)]
    assert {each.data_ptr() % 64 for each in tensors} == {0}


def test_a_system_that_refuses_huge_pages_still_gives_memory(monkeypatch):
    monkeypatch.setattr(mmap, "MADV_HUGEPAGE", -1)
    assert arena.Arena().empty(2, dtype=torch.int32).fill_(5).tolist() == [5, 5]
