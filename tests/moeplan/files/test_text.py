import pytest

from costmodel.errors import InputError
from costmodel.limits import MAX_NESTING
from moeplan.files import keys, syntax, text


@pytest.fixture
def file(tmp_path):
    def write(content):
        (tmp_path / "f").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "f"

    return write


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le", "cp1252"])
def test_encoding_and_newlines_do_not_matter(file, encoding, newline):
    assert text.read_text(file(f"café €{newline}2".encode(encoding))) == "café €\n2"


@pytest.mark.parametrize("content", ["id,gpus,notes\na,1✓024,°\n", "5;1\N{MINUS SIGN}200\n3;═══\n", "°±°±§"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_symbols_are_not_taken_for_another_encoding(file, content, encoding):
    assert text.read_text(file(f"{content}\n".encode(encoding))) == f"{content}\n"


def test_text_pasted_from_a_web_page(file):
    assert syntax.read_toml(file("```toml\na =\N{NO-BREAK SPACE}1\n```\n")) == {"a": 1}


def test_missing_files_and_folders(tmp_path):
    for name, cause in [("no", "does not exist"), ("", "is a folder"), ("x" * 999, "cannot be read")]:
        with pytest.raises(InputError, match=cause):
            text.read_bytes(tmp_path / name)


def test_the_size_limit(file, monkeypatch):
    monkeypatch.setattr(text, "MAX_FILE_BYTES", 4)
    assert text.read_bytes(file("1234")) == b"1234"
    with pytest.raises(InputError, match="past the limit"):
        text.read_bytes(file("12345"))


@pytest.mark.parametrize(
    ("read", "content", "cause"),
    [
        (text.read_text, " \n", "empty"),
        (text.read_text, b"PK\x03\x04...", "sheet as CSV"),
        (text.read_text, b"\x93NUMPY\x01\x00", "not text"),
        (text.read_text, b"id,model,notes\na1,deepseek-v3,first\0run\n", "damaged"),
        (syntax.read_json, '{\n"a": 1,\n}', "not valid JSON.*line [23]"),
        (syntax.read_json, '{"a": [1', "not valid JSON.*line 1 column 9"),
        (syntax.read_json, '{"a": 1, "a": 2}', "'a' appears twice"),
        (syntax.read_json, "{}\n{}", "line 2.*second"),
        (syntax.read_json, "9" * 5000, "not valid JSON"),
        (syntax.read_toml, "a = 1\na = 2\n", "not valid TOML.*line 2"),
        (syntax.read_yaml, "a: 1\na: 2", "line 2.*'a' appears twice"),
        (syntax.read_yaml, "a: 1\nb: c: d", "line 2"),
        (syntax.read_yaml, "&a [*a]", "nested"),
    ],
)
def test_faults_are_named(file, read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(file(content))


@pytest.mark.parametrize(
    ("read", "form"), [(syntax.read_json, '{"a": %s}'), (syntax.read_toml, "a = %s"), (syntax.read_yaml, "a: %s")]
)
def test_the_nesting_limit(file, read, form):
    assert "a" in read(file(form % ("[" * (MAX_NESTING - 1) + "]" * (MAX_NESTING - 1))))
    for depth in MAX_NESTING, 600:
        with pytest.raises(InputError, match="nested"):
            read(file(form % ("[" * depth + "]" * depth)))


@pytest.mark.parametrize(
    ("content", "second"), [('{"a": 1}\n\n{\n"a": 2\n}\n', "line 3"), ('[{"a": 1}, {"a": 2}]', "item 2")]
)
def test_json_lines_know_their_place(file, content, second):
    places, objects = zip(*syntax.json_objects(content, file(content)), strict=True)
    assert objects == ({"a": 1}, {"a": 2})
    assert second in str(places[1])


def test_keys_fold_unless_two_become_one():
    folded = keys.fold_keys({"HiddenSize": 1, "TOP-K": 2, "nicgbs": 3}, "f", ["nic_gb_s"])
    assert folded == {"hidden_size": 1, "top_k": 2, "nic_gb_s": 3}
    with pytest.raises(InputError, match="twice"):
        keys.fold_keys({"a": 1, "A": 2}, "f")


@pytest.mark.parametrize("form", ["%s = 1", "[%s]", "x = {%s = 1}"])
@pytest.mark.parametrize("part", ["a", '"a.b" ', "'a'"])
def test_a_toml_key_of_many_parts_is_refused_unparsed(file, monkeypatch, form, part):
    assert syntax.read_toml(file(form % ".".join([part] * 60)))
    monkeypatch.delattr("tomllib.loads")
    with pytest.raises(InputError, match="nested"):
        syntax.read_toml(file(form % ".".join([part] * 100_000)))
