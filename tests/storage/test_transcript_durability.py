from contextlib import closing

from warmline.storage.transcripts import Transcripts


def test_a_commit_waits_for_the_disk_itself(tmp_path):
    with closing(Transcripts(tmp_path / "sessions.sqlite")) as transcripts:
        assert transcripts.execute("PRAGMA fullfsync")[0] == [(1,)]
        assert transcripts.execute("PRAGMA synchronous")[0] == [(3,)]
