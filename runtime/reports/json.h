// Just enough to write JSON.
#pragma once

#include <cmath>
#include <string>
#include <string_view>
#include <type_traits>

#include "core/error.h"

namespace executorch_vulkan {

class Json {
 public:
  Json() : text_("null") {}
  Json(const char* string) : Json(std::string(string)) {}
  Json(const std::string& string) : text_("\"") {
    for (const char letter : string) {
      const bool is_special = letter == '"' || letter == '\\' || static_cast<unsigned char>(letter) < 0x20;
      text_ += is_special ? format_text("\\u%04x", letter) : std::string(1, letter);
    }
    text_ += '"';
  }
  template <typename Number, typename = std::enable_if_t<std::is_arithmetic_v<Number>>>
  Json(Number number) {
    if constexpr (std::is_same_v<Number, bool>) {
      text_ = number ? "true" : "false";
    } else if constexpr (std::is_integral_v<Number>) {
      text_ = std::to_string(number);
    } else {
      text_ = std::isfinite(number) ? format_text("%.9g", static_cast<double>(number)) : "null";
    }
  }

  static Json object() { return enclosed("{}"); }
  static Json array() { return enclosed("[]"); }
  template <typename Items>
  static Json array(const Items& items) {
    Json json = array();
    for (const auto& item : items) json.push(item);
    return json;
  }

  Json& set(const char* key, const Json& value) { return append(Json(key).text_ + ": " + value.text_); }
  Json& push(const Json& value) { return append(value.text_); }

  const std::string& text() const { return text_; }

 private:
  static Json enclosed(const char* brackets) {
    Json json;
    json.text_ = brackets;
    return json;
  }

  Json& append(const std::string& member) {
    text_.insert(text_.size() - 1, text_.size() > 2 ? ", " + member : member);
    return *this;
  }

  std::string text_;
};

}  // namespace executorch_vulkan
