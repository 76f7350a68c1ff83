#include "graph_conv/cpu_mixing.h"

namespace pk::PK_ISA {
namespace {

template <class T>
class MixingForward : MixingLayer<T> {
  using Base = MixingLayer<T>;
  using Base::by_receiver_, Base::by_sender_, Base::categories_, Base::in_, Base::nodes_;
  using typename Base::Scratch;

 public:
  explicit MixingForward(const GraphConvInputs& in) : Base(in) {}

  void run(int threads, const Tensor& y, const Tensor& products) const {
    for_each_output_block<T, Scratch>(threads, y, by_sender_.row_count, this->depth_,
                                      [&](Range frames, Range columns, Scratch& scratch) {
                                        fill_block(y, products, frames, columns, scratch);
                                      });
  }

 private:
  void fill_block(const Tensor& y, const Tensor& products, Range frames, Range columns,
                  Scratch& scratch) const {
    const Rows<T> x = view_or_copy_rows(in_.x, frames, scratch.x);
    const OutputBlock<T> target(y, frames, columns, scratch.target);
    for (int64_t category = 0; category < categories_; ++category) {
      const Rows<T> h = compute_products(category, x, products, frames, columns, scratch);
      const Rows<T> scales = select_rows(this->sender_factors_, category, columns.begin);
      const Rows<T> factors = select_rows(this->factors_, category, columns.begin);
      const Rows<T> bias = select_rows(bias_, 0, columns.begin);
      for (int64_t frame = 0; frame < frames.size(); ++frame) {
        const auto make_writer = [=, out = select_rows(target.rows, frame), last_floor = floor_](
                                     const auto& row, int64_t column) PK_INLINE_LAMBDA {
          T* total = out(0, row.node) + column;
          const T* start = row.first ? bias(0, row.node) + column : total;
          const T* factor = factors(0, row.node) + column;
          const Vec<T> floor = splat<T>(row.last ? last_floor : -INFINITY);
          return [=](int i, Vec<T> sum) PK_INLINE_LAMBDA {
            store(total + i, vector_max(floor, load(start + i) + sum * load(factor + i)));
          };
        };
        Base::mix(by_receiver_.rows(category),
                  {select_rows(h, frame), scales, by_sender_.rows(category)},
                  pad_to_lanes<T>(columns.size()), scratch, make_writer);
      }
    }
    for (const int64_t node : by_receiver_.isolated) target.fill_node(node, bias_(0, node), floor_);
    target.flush();
  }

  Rows<T> compute_products(int64_t category, Rows<T> x, const Tensor& products, Range frames,
                           Range columns, Scratch& scratch) const {
    if (!products) {
      const Rows<T> h = allocate_rows(scratch.products, frames.size(), nodes_, columns.size());
      this->multiply_senders(category, x, frames.size(), columns, h, scratch);
      return h;
    }
    const Tensor saved = select_category(products, category);
    const OutputBlock<T> block(saved, frames, columns, scratch.products);
    this->multiply_senders(category, x, frames.size(), columns, block.rows, scratch);
    auto senders = by_sender_.rows(category);
    for (int64_t node = 0; node < nodes_; ++node) {
      if (senders.empty() || senders[0].node != node) {
        block.fill_node(node, this->zeros_);
      } else {
        senders = senders.subspan(1);
      }
    }
    block.flush();
    return block.rows;
  }

  Buffer<T> bias_buffer_;
  const Rows<T> bias_ = load_bias(in_, bias_buffer_);
  const T floor_ = in_.relu ? 0 : -INFINITY;
};

}  // namespace

template <class T>
void run_mixing_forward(int threads, const GraphConvInputs& in, const Tensor& y,
                        const Tensor& products) {
  MixingForward<T>(in).run(threads, y, products);
}

template void run_mixing_forward<float>(int, const GraphConvInputs&, const Tensor&, const Tensor&);
template void run_mixing_forward<double>(int, const GraphConvInputs&, const Tensor&, const Tensor&);

}  // namespace pk::PK_ISA
