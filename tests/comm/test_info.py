"""`Info`, through MPI's methods and as a mapping."""

import pickle

import pytest

import aiompi as MPI


def test_keys_stay_in_the_order_in_which_they_were_first_set():
    info = MPI.Info.Create([("b", "1"), ("a", "")])
    info.Set("b", "2")
    assert [info.Get_nthkey(n) for n in range(info.Get_nkeys())] == ["b", "a"]
    assert (info.Get("b"), info.Get("a"), info.Get("c")) == ("2", "", None)
    info.Delete("a")
    assert info.items() == [("b", "2")]


def test_it_works_as_a_mapping():
    info = MPI.Info.Create({"a": "1"})
    info["b"] = "2"
    info.update(MPI.Info.Create({"c": "3"}), d="4")
    assert dict(info) == {"a": "1", "b": "2", "c": "3", "d": "4"}
    assert (len(info), list(info), info.values()) == (4, list("abcd"), list("1234"))
    assert (info.pop("a"), info.pop("a", "gone"), info.popitem()) == ("1", "gone", ("d", "4"))
    del info["b"]
    assert ("b" in info, "c" in info, info.get("b", "none")) == (False, True, "none")
    info.clear()
    for call in (lambda: info["c"], lambda: info.pop("c"), info.popitem):
        with pytest.raises(KeyError):
            call()


def test_it_is_true_until_it_is_freed():
    info = MPI.Info.Create()
    assert info
    info.Free()
    assert not info
    assert info == MPI.INFO_NULL == MPI.Info()
    info.free()
    with pytest.raises(ValueError, match="INFO_NULL"):
        info.Free()


def test_a_duplicate_is_independent_and_a_second_handle_is_not():
    info = MPI.Info.Create({"a": "1"})
    duplicate, handle = info.Dup(), MPI.Info(info)
    info["a"] = "2"
    assert (duplicate["a"], handle["a"]) == ("1", "2")
    assert handle == info != info.copy()


def test_info_null_reads_as_empty_and_takes_nothing():
    null = MPI.INFO_NULL
    assert (len(null), null.items(), null.get("a"), null.pop("a", "d")) == (0, [], None, "d")
    assert null.copy() == null
    with pytest.raises(KeyError):
        null["a"] = "1"
    with pytest.raises(ValueError, match="INFO_NULL"):
        null.Get("a")


def test_info_env_describes_the_process_and_cannot_change():
    assert MPI.INFO_ENV["host"] == MPI.Get_processor_name()
    made = MPI.Info.Create_env(["a", "b", "c"])
    assert (made["command"], made["argv"]) == ("a", "b c")
    for call in (MPI.INFO_ENV.Free, MPI.INFO_ENV.clear, lambda: MPI.INFO_ENV.Set("a", "b")):
        with pytest.raises(ValueError, match="INFO_ENV can't be changed"):
            call()
    MPI.INFO_ENV.free()
    assert MPI.INFO_ENV


def test_it_is_pickled_by_value_and_predefined_ones_by_name():
    assert pickle.loads(pickle.dumps(MPI.Info.Create({"a": "1"}))).items() == [("a", "1")]
    for info in (MPI.INFO_NULL, MPI.INFO_ENV):
        assert pickle.loads(pickle.dumps(info)) is info
        assert pickle.loads(pickle.dumps(MPI.Info(info))) == info


@pytest.mark.parametrize(
    ("method", "arguments", "kind", "error_class"),
    [
        ("Set", ("", "x"), ValueError, MPI.ERR_INFO_KEY),
        ("Set", ("k" * (MPI.MAX_INFO_KEY + 1), "x"), ValueError, MPI.ERR_INFO_KEY),
        ("Set", (1, "x"), TypeError, MPI.ERR_INFO_KEY),
        ("Set", ("k", 1), TypeError, MPI.ERR_INFO_VALUE),
        ("Set", ("k", "v" * (MPI.MAX_INFO_VAL + 1)), ValueError, MPI.ERR_INFO_VALUE),
        ("Delete", ("k",), ValueError, MPI.ERR_INFO_NOKEY),
        ("Get_nthkey", (0,), ValueError, MPI.ERR_ARG),
        ("update", (3,), TypeError, MPI.ERR_INFO),
    ],
)
def test_a_bad_argument_has_the_standards_error_class(method, arguments, kind, error_class):
    with pytest.raises(kind) as caught:
        getattr(MPI.Info.Create(), method)(*arguments)
    assert caught.value.Get_error_class() == error_class
