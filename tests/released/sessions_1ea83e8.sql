-- A dump of a sessions.sqlite that release 1ea83e8 wrote. Never edit it.
BEGIN TRANSACTION;
CREATE TABLE transcripts (
    kind TEXT NOT NULL,
    id TEXT NOT NULL,
    revision TEXT NOT NULL,
    created REAL NOT NULL,
    updated REAL NOT NULL,
    adapter TEXT,
    title TEXT NOT NULL,
    message_count INTEGER NOT NULL,
    messages TEXT NOT NULL,
    history TEXT NOT NULL,
    response TEXT NOT NULL,
    PRIMARY KEY (kind, id)
);
INSERT INTO "transcripts" VALUES('session','support','ea4130bbaeb24166bdb2dae6986c7c61',1.79851725697967934603e+09,1.7985172570488271713e+09,NULL,'Grüße 🙂',5,'[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüße 🙂"}, {"role": "assistant", "content": " ar=�```"}, {"role": "user", "content": "Two\nlines, ''quoted''"}, {"role": "assistant", "content": "(`� e�"}]','{"tokenizer": "2a59ccbd1b2c14409686b043260ef938318bea2b21a40c11fc12d806c7aa2f28", "text": "<|start|>system\nBe brief.<|end|>\n<|start|>user\nGr\u00fc\u00dfe \ud83d\ude42<|end|>\n<|start|>assistant\n ar=\ufffd```<|end|>\n<|start|>user\nTwo\nlines, ''quoted''<|end|>\n<|start|>assistant\n(`\ufffd e\ufffd", "token_ids": [0, 84, 90, 268, 70, 78, 200, 35, 70, 286, 83, 74, 272, 15, 1, 200, 0, 86, 84, 270, 200, 40, 83, 129, 122, 129, 255, 70, 222, 174, 255, 249, 226, 1, 200, 0, 334, 84, 299, 296, 85, 200, 366, 30, 120, 294, 65, 1, 200, 0, 86, 84, 270, 200, 53, 88, 80, 200, 77, 276, 267, 13, 222, 8, 347, 80, 85, 298, 8, 1, 200, 0, 334, 84, 299, 296, 85, 200, 9, 65, 120, 287, 150], "marks": [[3, 89, 47, 47], [5, 163, 83, 83]]}','null');
INSERT INTO "transcripts" VALUES('session','rewound','c988975803cb4142a8d3966908e70b86',1.79851725697967934603e+09,1.79851725706300973896e+09,NULL,'Grüße 🙂',3,'[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüße 🙂"}, {"role": "assistant", "content": " ar=�```"}]','{"tokenizer": "2a59ccbd1b2c14409686b043260ef938318bea2b21a40c11fc12d806c7aa2f28", "text": "<|start|>system\nBe brief.<|end|>\n<|start|>user\nGr\u00fc\u00dfe \ud83d\ude42<|end|>\n<|start|>assistant\n ar=\ufffd```", "token_ids": [0, 84, 90, 268, 70, 78, 200, 35, 70, 286, 83, 74, 272, 15, 1, 200, 0, 86, 84, 270, 200, 40, 83, 129, 122, 129, 255, 70, 222, 174, 255, 249, 226, 1, 200, 0, 334, 84, 299, 296, 85, 200, 366, 30, 120, 294, 65], "marks": [[3, 89, 47, 47]]}','null');
INSERT INTO "transcripts" VALUES('session','empty','5231742783b54988a10af6e4b956a32c',1.79851725707636022569e+09,1.79851725707641339302e+09,NULL,'',0,'[]','{"tokenizer": "", "text": "", "token_ids": [], "marks": []}','null');
INSERT INTO "transcripts" VALUES('session','tools','2e040fe5fe8346539cfbe91767d44cf2',1.79851725707889342309e+09,1.79851725707910084723e+09,'sql','Weather?',3,'[{"role": "user", "content": "Weather?"}, {"role": "assistant", "content": "", "reasoning_content": "Look it up.", "tool_calls": [{"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": "{\"city\": \"Paris\"}"}}]}, {"role": "tool", "tool_call_id": "call_1", "content": "Rain"}]','{"tokenizer": "", "text": "", "token_ids": [], "marks": []}','null');
COMMIT;
PRAGMA user_version = 1;
