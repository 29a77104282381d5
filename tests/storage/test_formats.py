import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from warmline.errors import NotFoundError, StorageError
from warmline.storage import database
from warmline.storage.sessions import as_export
from warmline.storage.transcripts import Transcript, Transcripts

RELEASED = Path(__file__).parents[1] / "released"


def store(folder, *dumps):
    with closing(sqlite3.connect(folder / "sessions.sqlite")) as connection:
        for dump in dumps:
            connection.executescript((RELEASED / dump).read_text("utf-8"))
    return folder / "sessions.sqlite"


def rows(file):
    with closing(sqlite3.connect(file)) as connection:
        return connection.execute("SELECT * FROM transcripts ORDER BY kind, id").fetchall()


def titles(file, user="default"):
    with closing(Transcripts(file, user)) as transcripts:
        return [summary.title for summary in transcripts.summaries()]


def test_format_1_goes_whole_to_the_default_user_however_many_open_it_at_once(tmp_path):
    file = store(tmp_path, "sessions_1ea83e8.sql", "responses_v1.sql")
    before = rows(file)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(titles, [file] * 4))
    assert rows(file) == [(*row, "default", None) for row in before]
    assert titles(file, "ada") == []


def test_a_migration_that_fails_changes_nothing(tmp_path, monkeypatch):
    file = store(tmp_path, "sessions_v1.sql")
    before = rows(file)
    monkeypatch.setitem(database._MIGRATIONS, 1, (*database._MIGRATIONS[1], "no statement"))
    with closing(Transcripts(file)) as store_1, pytest.raises(StorageError, match="was changed"):
        store_1.save(Transcript("new"))
    assert rows(file) == before


@pytest.mark.parametrize("cause", ["readonly", "full"])
def test_format_1_is_read_where_it_cannot_be_migrated(tmp_path, monkeypatch, cause):
    file, connect = store(tmp_path, "sessions_1ea83e8.sql"), sqlite3.connect
    before = file.read_bytes()

    def hampered(_, *arguments, **options):
        mode = "ro" if cause == "readonly" else "rw"
        connection = connect(f"{file.as_uri()}?mode={mode}", *arguments, **options, uri=True)
        connection.execute("PRAGMA max_page_count = 1")  # so no more than it has
        return connection

    def everything():
        return [transcripts.get(summary.id) for summary in transcripts.summaries()]

    with closing(Transcripts(file)) as transcripts:
        with monkeypatch.context() as patch:
            patch.setattr(sqlite3, "connect", hampered)
            read = everything()
            assert transcripts.of("ada").summaries("a") == []
            with pytest.raises(StorageError, match=f"{cause}.*nothing was changed"):
                transcripts.save(read[0])
        assert file.read_bytes() == before
        assert read == everything()
        transcripts.save(read[0])


def test_a_process_of_format_1_still_stores_after_another_has_migrated(tmp_path):
    file = store(tmp_path, "sessions_v1.sql")
    with closing(sqlite3.connect(file, isolation_level=None)) as earlier:
        read = earlier.execute("SELECT * FROM transcripts WHERE kind = 'session'")
        names, row = ", ".join(column[0] for column in read.description), read.fetchall()[0]
        count = len(titles(file))
        statement = f"INSERT OR IGNORE INTO transcripts ({names}) VALUES (?, 'new'{', ?' * 9})"
        earlier.execute(statement, (row[0], *row[2:]))
    assert len(titles(file)) == count + 1


def test_format_2_keeps_users_apart_and_holds_content_parts(tmp_path):
    with closing(Transcripts(store(tmp_path, "sessions_v2.sql"))) as default:
        ada = default.of("ada")
        assert (ada.get("kept").title, ada.get("kept").model) == ("What is this?", "small")
        assert [as_export(each.get("kept"))["version"] for each in (default, ada)] == [1, 2]
        assert [len(ada.summaries(text)) for text in ("IS THIS", "AAAA", "héllo")] == [1, 0, 0]
        assert ada.get("kept").owner != default.get("kept").owner
        ada.delete("kept")
        with pytest.raises(NotFoundError):
            ada.get("kept")
        assert default.get("kept").title == "Héllo"
