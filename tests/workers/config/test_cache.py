from seriatim.workers.config.cache import AttentionCache, CacheLayout


def test_layers_share_a_tensor_only_across_tables_and_with_the_same_shape():
    full = AttentionCache(64)
    windowed = AttentionCache(64, window=8)
    wider = AttentionCache(128)
    layout = CacheLayout([windowed, full, windowed, full, wider])
    assert layout.table_windows == [None, 8]
    assert list(layout.places.values()) == [(1, 0), (0, 0), (1, 1), (0, 1), (0, 2)]
    assert layout.tensors == [full, full, wider]


def test_many_windowed_layers_are_spread_over_tables_so_that_blocks_waste_no_room():
    layout = CacheLayout([AttentionCache(64, window=8)] * 5 + [AttentionCache(64)])
    assert layout.table_windows == [None, *[8] * 5]
    assert len(layout.tensors) == 1
