-- A store of format version 2. Never edit this file.
CREATE TABLE transcripts (
    kind TEXT NOT NULL, id TEXT NOT NULL, revision TEXT NOT NULL, created REAL NOT NULL,
    updated REAL NOT NULL, adapter TEXT, title TEXT NOT NULL, message_count INTEGER NOT NULL,
    messages TEXT NOT NULL, history TEXT NOT NULL, response TEXT NOT NULL,
    user TEXT NOT NULL DEFAULT 'default',
    model TEXT, PRIMARY KEY (user, kind, id)
);
INSERT INTO transcripts VALUES (
    'session', 'kept', '945eecbf', 1767225600.0, 1767225660.0, NULL, 'Héllo', 1,
    '[{"role": "user", "content": "Héllo"}]',
    '{"tokenizer": "2a59ccbd", "text": "Hi", "token_ids": [7, 1], "marks": [[1, 2, 1, 2]]}',
    'null', 'default', NULL
), (
    'session', 'kept', '1f0c22aa', 1767225600.0, 1767225660.0, NULL, 'What is this?', 1,
    '[{"role": "user", "content": [{"type": "text", "text": "What is this?"},
      {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]}]',
    '{"tokenizer": "", "text": "", "token_ids": [], "marks": []}', 'null', 'ada', 'small'
);
PRAGMA user_version = 2;
