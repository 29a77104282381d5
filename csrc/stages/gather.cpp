// Tensor parallelism's all-gather.
#include <numeric>

#include "runtime/communicator.h"
#include "stages/stages.h"

namespace warmline {

Stage stages::gather(Input x, std::vector<int> widths, int slots, Output y) {
  require(slots > 0 && !widths.empty() && std::ranges::min(widths) > 0 &&
              std::accumulate(widths.begin(), widths.end(), int64_t(0)) * slots == y.width,
          "a gather's arrays don't match");
  Limits limits;
  limits.fit_rows(x, y);
  const size_t widest = std::ranges::max(widths) * slots;

  return {limits, [=](Context& context, const Batch& batch) {
            const int rows = batch.rows.size();
            Communicator* communicator = context.communicator.get();
            require(communicator && communicator->size() == int(widths.size()) &&
                        rows * widest <= communicator->capacity() &&
                        x.width == widths[communicator->rank()] * slots,
                    "a gather doesn't match the communicator");
            context.pool.run(rows, [&](int row, int) {
              std::copy_n(x[row], x.width, communicator->outbox() + size_t(row) * x.width);
            });
            communicator->exchange(rows * widest);
            context.pool.run(rows, [&](size_t row, int) {
              float* to = y[row];
              for (int slot = 0; slot < slots; slot++)
                for (int rank = 0; rank < communicator->size(); rank++)
                  to = std::copy_n(communicator->inbox(rank) + (row * slots + slot) * widths[rank],
                                   widths[rank], to);
            });
          }};
}

}  // namespace warmline
