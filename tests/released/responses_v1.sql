-- A stored response of format version 1, to add to sessions_v1.sql. Never edit this file.
INSERT INTO transcripts VALUES (
    'response', 'resp_905a', '945eecbf', 1767225600.0, 1767225660.0, NULL, 'Héllo', 2,
    '[{"role": "user", "content": "Héllo"}, {"role": "assistant", "content": "Hi."}]',
    '{"tokenizer": "2a59ccbd", "text": "H\u00e9llo Hi.", "token_ids": [7, 8, 1], "marks": [[2, 9, 2, 3]]}',
    '{"id": "resp_905a", "object": "response", "created_at": 1767225600, "model": "base",
      "status": "completed", "error": null, "incomplete_details": null, "dropped_messages": 0,
      "instructions": null, "previous_response_id": null, "metadata": {}, "store": true,
      "tools": [], "tool_choice": "auto", "parallel_tool_calls": true, "text": {},
      "max_output_tokens": null, "truncation": "disabled", "top_p": null, "temperature": null,
      "usage": {"input_tokens": 1, "output_tokens": 2, "total_tokens": 3,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0}},
      "output": [{"id": "item_0_resp_905a", "status": "completed", "type": "message",
        "role": "assistant", "content": [{"type": "output_text", "text": "Hi.", "annotations": []}]}]}'
);
