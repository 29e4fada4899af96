// A Vulkan layer that writes down the compute work that a program asks for, and passes none of it to the driver.
// In the folder $LAB_CAPTURE it leaves each shader as N.spv, and in `log` a line of JSON for each dispatch.
// It serves one instance and one device, and descriptors that are written through templates, as ncnn's are.
#define VK_NO_PROTOTYPES
#include <vulkan/vk_layer.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <fstream>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {

PFN_vkGetInstanceProcAddr next_instance_function;
PFN_vkGetDeviceProcAddr next_device_function;
VkInstance the_instance;

std::mutex mutex;
// The fields that each object adds to a dispatch's JSON.
std::map<const void*, std::string> fields;
std::deque<std::string> pipelines;  // a pipeline's handle is the address of its fields
std::map<VkDescriptorUpdateTemplate, std::vector<VkDescriptorUpdateTemplateEntry>> templates;
uint32_t shader_count;
VkPipelineRobustnessBufferBehavior robustness;
// Of the next dispatch.
const std::string* bound_pipeline;
std::vector<uint32_t> push_words;
VkDeviceSize bound_bytes;

#define NEXT(name) reinterpret_cast<PFN_vk##name>(next_device_function(device, "vk" #name))

std::ofstream output(const std::string& name) {
  return std::ofstream(std::string(getenv("LAB_CAPTURE")) + "/" + name, std::ios::app | std::ios::binary);
}

std::string field(const char* name, const std::vector<uint32_t>& numbers) {
  std::string text;
  for (const uint32_t number : numbers) text += (text.empty() ? "" : ", ") + std::to_string(number);
  return "\"" + std::string(name) + "\": [" + text + "], ";
}

std::string field(const char* name, uint64_t number) {
  return "\"" + std::string(name) + "\": " + std::to_string(number) + ", ";
}

const VkBaseInStructure* find_in_chain(const void* chain, VkStructureType type) {
  const auto* link = static_cast<const VkBaseInStructure*>(chain);
  while (link != nullptr && link->sType != type) link = link->pNext;
  return link;
}

// Takes this layer's link out of the loader's chain.
template <typename Info>
auto take_link(const void* chain, VkStructureType type) {
  auto* info = static_cast<Info*>(const_cast<void*>(chain));
  while (info->sType != type || info->function != VK_LAYER_LINK_INFO) {
    info = static_cast<Info*>(const_cast<void*>(info->pNext));
  }
  auto* link = info->u.pLayerInfo;
  info->u.pLayerInfo = link->pNext;
  return link;
}

VkResult CreateInstance(const VkInstanceCreateInfo* info, const VkAllocationCallbacks* allocator, VkInstance* made) {
  const auto* link = take_link<VkLayerInstanceCreateInfo>(info->pNext, VK_STRUCTURE_TYPE_LOADER_INSTANCE_CREATE_INFO);
  next_instance_function = link->pfnNextGetInstanceProcAddr;
  const auto create = reinterpret_cast<PFN_vkCreateInstance>(next_instance_function(nullptr, "vkCreateInstance"));
  const VkResult result = create(info, allocator, made);
  the_instance = *made;
  return result;
}

// Drivers merge fewer loads when they must check each against its buffer's end.
VkPipelineRobustnessBufferBehavior robustness_of(const VkDeviceCreateInfo& info) {
  const auto* strict = reinterpret_cast<const VkPhysicalDeviceRobustness2FeaturesEXT*>(
      find_in_chain(info.pNext, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ROBUSTNESS_2_FEATURES_EXT));
  if (strict != nullptr && strict->robustBufferAccess2)
    return VK_PIPELINE_ROBUSTNESS_BUFFER_BEHAVIOR_ROBUST_BUFFER_ACCESS_2;
  const auto* chained = reinterpret_cast<const VkPhysicalDeviceFeatures2*>(
      find_in_chain(info.pNext, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2));
  const VkPhysicalDeviceFeatures* core = chained != nullptr ? &chained->features : info.pEnabledFeatures;
  return core != nullptr && core->robustBufferAccess ? VK_PIPELINE_ROBUSTNESS_BUFFER_BEHAVIOR_ROBUST_BUFFER_ACCESS
                                                     : VK_PIPELINE_ROBUSTNESS_BUFFER_BEHAVIOR_DEVICE_DEFAULT;
}

VkResult CreateDevice(VkPhysicalDevice gpu, const VkDeviceCreateInfo* info, const VkAllocationCallbacks* allocator,
                      VkDevice* made) {
  const auto* link = take_link<VkLayerDeviceCreateInfo>(info->pNext, VK_STRUCTURE_TYPE_LOADER_DEVICE_CREATE_INFO);
  robustness = robustness_of(*info);
  next_device_function = link->pfnNextGetDeviceProcAddr;
  const auto create = reinterpret_cast<PFN_vkCreateDevice>(next_instance_function(the_instance, "vkCreateDevice"));
  return create(gpu, info, allocator, made);
}

VkResult CreateShaderModule(VkDevice device, const VkShaderModuleCreateInfo* info,
                            const VkAllocationCallbacks* allocator, VkShaderModule* made) {
  const std::lock_guard lock(mutex);
  const VkResult result = NEXT(CreateShaderModule)(device, info, allocator, made);
  output(std::to_string(++shader_count) + ".spv").write(reinterpret_cast<const char*>(info->pCode), info->codeSize);
  fields[*made] = field("shader", shader_count);
  return result;
}

VkResult CreateDescriptorSetLayout(VkDevice device, const VkDescriptorSetLayoutCreateInfo* info,
                                   const VkAllocationCallbacks* allocator, VkDescriptorSetLayout* made) {
  const std::lock_guard lock(mutex);
  const VkResult result = NEXT(CreateDescriptorSetLayout)(device, info, allocator, made);
  std::vector<uint32_t> numbers;
  std::vector<uint32_t> types;
  for (uint32_t i = 0; i < info->bindingCount; ++i) {
    numbers.push_back(info->pBindings[i].binding);
    types.push_back(info->pBindings[i].descriptorType);
  }
  fields[*made] = field("bindings", numbers) + field("descriptor_types", types);
  return result;
}

VkResult CreatePipelineLayout(VkDevice device, const VkPipelineLayoutCreateInfo* info,
                              const VkAllocationCallbacks* allocator, VkPipelineLayout* made) {
  const std::lock_guard lock(mutex);
  const VkResult result = NEXT(CreatePipelineLayout)(device, info, allocator, made);
  fields[*made] = field("push_bytes", info->pushConstantRangeCount != 0 ? info->pPushConstantRanges->size : 0);
  if (info->setLayoutCount != 0) fields[*made] += fields[info->pSetLayouts[0]];
  return result;
}

std::string describe_stage(const VkPipelineShaderStageCreateInfo& stage) {
  std::vector<uint32_t> ids;
  std::vector<uint32_t> values;
  const VkSpecializationInfo* constants = stage.pSpecializationInfo;
  for (uint32_t i = 0; constants != nullptr && i < constants->mapEntryCount; ++i) {
    const VkSpecializationMapEntry& entry = constants->pMapEntries[i];
    ids.push_back(entry.constantID);
    std::memcpy(&values.emplace_back(), static_cast<const char*>(constants->pData) + entry.offset,
                std::min<size_t>(entry.size, 4));
  }
  const auto* subgroup = reinterpret_cast<const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo*>(
      find_in_chain(stage.pNext, VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO));
  return fields[stage.module] + field("robustness", robustness) + field("constant_ids", ids) +
         field("constants", values) + field("subgroup_size", subgroup != nullptr ? subgroup->requiredSubgroupSize : 0);
}

VkResult CreateComputePipelines(VkDevice, VkPipelineCache, uint32_t count, const VkComputePipelineCreateInfo* infos,
                                const VkAllocationCallbacks*, VkPipeline* made) {
  const std::lock_guard lock(mutex);
  for (uint32_t i = 0; i < count; ++i) {
    pipelines.push_back(describe_stage(infos[i].stage) + fields[infos[i].layout]);
    made[i] = reinterpret_cast<VkPipeline>(&pipelines.back());
  }
  return VK_SUCCESS;
}

void DestroyPipeline(VkDevice, VkPipeline, const VkAllocationCallbacks*) {}

VkResult CreateDescriptorUpdateTemplateKHR(VkDevice device, const VkDescriptorUpdateTemplateCreateInfo* info,
                                           const VkAllocationCallbacks* allocator, VkDescriptorUpdateTemplate* made) {
  const std::lock_guard lock(mutex);
  const VkResult result = NEXT(CreateDescriptorUpdateTemplateKHR)(device, info, allocator, made);
  templates[*made].assign(info->pDescriptorUpdateEntries,
                          info->pDescriptorUpdateEntries + info->descriptorUpdateEntryCount);
  return result;
}

// A range that is bound twice counts once.
void CmdPushDescriptorSetWithTemplateKHR(VkCommandBuffer, VkDescriptorUpdateTemplate update, VkPipelineLayout, uint32_t,
                                         const void* data) {
  const std::lock_guard lock(mutex);
  std::map<std::pair<VkBuffer, VkDeviceSize>, VkDeviceSize> ranges;
  for (const VkDescriptorUpdateTemplateEntry& entry : templates[update]) {
    if (entry.descriptorType != VK_DESCRIPTOR_TYPE_STORAGE_BUFFER) continue;
    const auto* range = reinterpret_cast<const VkDescriptorBufferInfo*>(static_cast<const char*>(data) + entry.offset);
    ranges[{range->buffer, range->offset}] = range->range;
  }
  bound_bytes = 0;
  for (const auto& [start, size] : ranges) bound_bytes += size;
}

void CmdBindPipeline(VkCommandBuffer, VkPipelineBindPoint, VkPipeline pipeline) {
  const std::lock_guard lock(mutex);
  bound_pipeline = reinterpret_cast<const std::string*>(pipeline);
}

void CmdPushConstants(VkCommandBuffer, VkPipelineLayout, VkShaderStageFlags, uint32_t offset, uint32_t size,
                      const void* data) {
  const std::lock_guard lock(mutex);
  push_words.resize((offset + size) / 4);
  std::memcpy(push_words.data() + offset / 4, data, size);
}

void CmdDispatch(VkCommandBuffer, uint32_t x, uint32_t y, uint32_t z) {
  const std::lock_guard lock(mutex);
  output("log") << "{" << *bound_pipeline << field("push", push_words) << field("grid", {x, y, z})
                << "\"bytes\": " << bound_bytes << "}\n";
  bound_bytes = 0;
}

#define INTERCEPT(function) \
  if (std::strcmp(name, "vk" #function) == 0) return reinterpret_cast<PFN_vkVoidFunction>(function)

PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char* name) {
  INTERCEPT(GetDeviceProcAddr);
  INTERCEPT(CreateShaderModule);
  INTERCEPT(CreateDescriptorSetLayout);
  INTERCEPT(CreatePipelineLayout);
  INTERCEPT(CreateComputePipelines);
  INTERCEPT(DestroyPipeline);
  INTERCEPT(CreateDescriptorUpdateTemplateKHR);
  INTERCEPT(CmdPushDescriptorSetWithTemplateKHR);
  INTERCEPT(CmdBindPipeline);
  INTERCEPT(CmdPushConstants);
  INTERCEPT(CmdDispatch);
  return next_device_function(device, name);
}

PFN_vkVoidFunction GetInstanceProcAddr(VkInstance instance, const char* name) {
  INTERCEPT(GetInstanceProcAddr);
  INTERCEPT(CreateInstance);
  INTERCEPT(CreateDevice);
  return next_instance_function != nullptr ? next_instance_function(instance, name) : nullptr;
}

}  // namespace

extern "C" VkResult vkNegotiateLoaderLayerInterfaceVersion(VkNegotiateLayerInterface* interface) {
  interface->loaderLayerInterfaceVersion = 2;
  interface->pfnGetInstanceProcAddr = GetInstanceProcAddr;
  interface->pfnGetDeviceProcAddr = GetDeviceProcAddr;
  interface->pfnGetPhysicalDeviceProcAddr = nullptr;
  return VK_SUCCESS;
}
