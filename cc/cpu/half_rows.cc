#include "cc/cpu/half_rows.h"

#include "cc/cpu/lanes.h"

namespace tf_sparse {
namespace {

// Calls body(first element, LaneCount), compiled for `isa`.
template <class Body>
void AtElement(const TableView& table, int64_t row, int64_t column, Isa isa, const Body& body) {
  const int64_t offset = row * table.width + column;
  RunOn(isa, [&](auto lanes) {
    if (table.storage == Storage::kFloat16) {
      body(static_cast<Float16*>(table.weights) + offset, lanes);
    } else {
      body(static_cast<Bfloat16*>(table.weights) + offset, lanes);
    }
  });
}

}  // namespace

void WidenRow(const TableView& table, int64_t row, int64_t column, int64_t count, float* to,
              Isa isa) {
  AtElement(table, row, column, isa, [=](const auto* from, auto widest) {
    ForEachLanes<widest()>(
        0, count, [=](auto lanes, int64_t i) { decltype(lanes)::Load(from + i).Store(to + i); });
  });
}

void NarrowRow(const TableView& table, int64_t row, int64_t column, int64_t count,
               const float* from, Isa isa) {
  const uint32_t of_row = table.noise.OfRow(row), first = column, size = count;
  AtElement(table, row, column, isa, [=](auto* to, auto) {
    for (uint32_t i = 0; i < size; ++i) {
      to[i].bits = to->Narrow(from[i], RoundingNoise::OfColumn(of_row, first + i));
    }
  });
}

}  // namespace tf_sparse
