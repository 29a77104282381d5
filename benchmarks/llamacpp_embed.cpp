// Two calls over llama.cpp's library, for embedding_peers.py to time.
#include <algorithm>

#include "llama.h"

namespace {
constexpr int kMostTexts = 32, kMostTokens = 8192;
llama_context* context;
llama_batch batch;
int width;
}  // namespace

// Returns the width of a vector.
extern "C" int load(const char* file, int threads) {
  llama_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
  llama_backend_init();
  llama_model* model = llama_model_load_from_file(file, llama_model_default_params());
  llama_context_params params = llama_context_default_params();
  params.embeddings = params.kv_unified = true;
  params.n_ctx = params.n_batch = params.n_ubatch = kMostTokens;
  params.n_seq_max = kMostTexts;
  params.n_threads = params.n_threads_batch = threads;
  context = llama_init_from_model(model, params);
  batch = llama_batch_init(kMostTokens, 0, 1);
  return width = llama_model_n_embd(model);
}

extern "C" int embed(const int* tokens, const int* lengths, int texts, float* vectors) {
  batch.n_tokens = 0;
  for (int text = 0; text < texts; text++)
    for (int position = 0; position < lengths[text]; position++) {
      const int i = batch.n_tokens++;
      batch.token[i] = tokens[i], batch.pos[i] = position, batch.logits[i] = true;
      batch.n_seq_id[i] = 1, batch.seq_id[i][0] = text;
    }
  if (const int failure = llama_decode(context, batch)) return failure;
  for (int text = 0; text < texts; text++)
    std::copy_n(llama_get_embeddings_seq(context, text), width, vectors + text * width);
  return 0;
}
