-- A store of format version 1, which every later release must open. Never edit this file.
CREATE TABLE transcripts (
    kind TEXT NOT NULL, id TEXT NOT NULL, revision TEXT NOT NULL, created REAL NOT NULL,
    updated REAL NOT NULL, adapter TEXT, title TEXT NOT NULL, message_count INTEGER NOT NULL,
    messages TEXT NOT NULL, history TEXT NOT NULL, response TEXT NOT NULL, PRIMARY KEY (kind, id)
);
INSERT INTO transcripts VALUES (
    'session', 'kept', '5f0c1d7e', 1767225600.0, 1767225660.0, NULL, 'Héllo', 3,
    '[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "H\u00e9llo"}, {"role": "assistant", "content": "Hi."}]',
    '{"tokenizer": "9b74c989", "text": "Be brief. H\u00e9llo Hi.", "token_ids": [7, 8, 9, 1], "marks": [[3, 19, 3, 4]]}',
    'null'
);
PRAGMA user_version = 1;
