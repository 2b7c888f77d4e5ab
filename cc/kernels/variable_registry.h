// Keeps an object beside a resource variable, for as long as that lives.
//
// The object is not a separate resource, so that one handle orders all the ops on both, reaches
// both on a parameter server, and frees both.
#ifndef TF_SPARSE_CC_KERNELS_VARIABLE_REGISTRY_H_
#define TF_SPARSE_CC_KERNELS_VARIABLE_REGISTRY_H_

#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "tensorflow/core/framework/resource_var.h"
#include "tensorflow/core/platform/refcount.h"

namespace tf_sparse {

template <class T>
class VariableRegistry {
 public:
  static VariableRegistry& Get() {
    static auto* const registry = new VariableRegistry;
    return *registry;
  }

  // Gives the variable an object, or returns false if it has one already.
  bool Add(tensorflow::Var* variable, std::shared_ptr<T> object) {
    Kept kept{std::move(object), Owner(variable, [this, variable] { Remove(variable); })};
    const std::lock_guard lock(mutex_);
    return objects_.try_emplace(variable, std::move(kept)).second;
  }

  std::shared_ptr<T> Find(const tensorflow::Var* variable) {
    const std::lock_guard lock(mutex_);
    const auto found = objects_.find(variable);
    return found == objects_.end() ? nullptr : found->second.object;
  }

 private:
  using Owner = tensorflow::core::WeakPtr<tensorflow::Var>;

  struct Kept {
    std::shared_ptr<T> object;
    Owner owner;  // whose end removes this
  };

  void Remove(const tensorflow::Var* variable) {
    typename decltype(objects_)::node_type removed;  // which is freed after the lock
    const std::lock_guard lock(mutex_);
    removed = objects_.extract(variable);
  }

  std::mutex mutex_;
  std::unordered_map<const tensorflow::Var*, Kept> objects_;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_KERNELS_VARIABLE_REGISTRY_H_
