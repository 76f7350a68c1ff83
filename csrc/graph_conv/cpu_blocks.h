// Blocks of frames that stay in the cache while the categories pass over them.
#pragma once

#include "graph_conv/cpu.h"
#include "graph_conv/cpu_product.h"

namespace pk::PK_ISA {

// A block's input and output rows should stay in the L2 cache.
constexpr int64_t kOutputBlockBytes = 384 << 10;
// Each block packs the weights anew, and needs this many rows to amortise that.
constexpr int64_t kMinOutputBlockRows = 192;

// Covers `out` with calls of `visit(frames, columns, scratch)`. Each frame takes `row_count`
// products of `depth` terms.
template <class T, class Scratch, class Visit>
void for_each_output_block(int threads, const Tensor& out, int64_t row_count, int64_t depth,
                           Visit visit) {
  const int64_t batch = out.size[0], nodes = out.size[1], width = out.size[2];
  const double vector_products = double(batch) * row_count * ceil_div(width, kLanes<T>);
  threads = choose_thread_count(vector_products * (depth + 8) / 2, threads);

  const int64_t row_bytes = sizeof(T) * (pad_to_lanes<T>(depth) + pad_to_lanes<T>(width));
  const int64_t needed =
      ceil_div(batch * nodes, std::max(kMinOutputBlockRows, kOutputBlockBytes / row_bytes));
  // With few rows, the columns are partitioned among threads, so that each reads only part of the
  // weights.
  const int64_t column_parts =
      std::min(ceil_div(threads, std::min(batch, needed)), ceil_div(width, kPanel<T>));
  const int64_t blocks = std::min(batch, round_up(needed, ceil_div(threads, column_parts)));

  parallel_for(
      threads, blocks * column_parts, [] { return Scratch{}; },
      [&](int64_t task, Scratch& scratch) {
        visit(partition_range(batch, blocks, task / column_parts),
              partition_range(width, column_parts, task % column_parts, kLanes<T>), scratch);
      });
}

// The padded rows of a block of a contiguous output: in the tensor itself if its dtype and width
// allow, or else in `buffer` until `flush`.
template <class T>
class OutputBlock {
 public:
  OutputBlock(const Tensor& out, Range frames, Range columns, Buffer<T>& buffer)
      : rows(has_padded_rows<T>(out)
                 ? view_rows<T>(out, frames.begin, columns.begin)
                 : allocate_rows(buffer, frames.size(), out.size[1], columns.size())),
        out_(out),
        frames_(frames),
        columns_(columns) {}

  // Sets a node to max(floor, values) in every frame. `values` starts at column 0 of the tensor.
  void fill_node(int64_t node, const T* values, T floor = -INFINITY) const {
    for (int64_t frame = 0; frame < frames_.size(); ++frame) {
      for (int64_t i = 0; i < columns_.size(); i += kLanes<T>) {
        store(rows(frame, node) + i, vector_max(splat(floor), load(values + columns_.begin + i)));
      }
    }
  }

  void flush() const {
    if (!has_padded_rows<T>(out_)) write_rows(rows, out_, frames_, columns_);
  }

  const Rows<T> rows;

 private:
  const Tensor& out_;
  const Range frames_, columns_;
};

}  // namespace pk::PK_ISA
