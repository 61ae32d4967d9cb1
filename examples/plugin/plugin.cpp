// An amp model as an LV2 plug-in. build.py exports the model as amp.h and amp.o.
#include <lv2/core/lv2.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <new>

#include "amp.h"

namespace {

enum Port { INPUT, OUTPUT, DRIVE, LATENCY, PORTS };  // as in manifest.ttl.in

struct Plugin {
    amp_instance model;
    float *ports[PORTS] = {};
    float driven[AMP_UP_TO];  // also keeps the model's input apart from its output, which a host need not do
};

LV2_Handle instantiate(const LV2_Descriptor *, double rate, const char *, const LV2_Feature *const *) {
    if (!amp_is_supported()) {
        std::fputs("rillet amp: this processor lacks instructions that the model needs.\n", stderr);
        return nullptr;
    }
    if (rate != AMP_RATE) {
        std::fprintf(stderr, "rillet amp: the model runs at %d Hz, not at %g Hz.\n", AMP_RATE, rate);
        return nullptr;
    }
    try {
        return new Plugin;
    } catch (const std::bad_alloc &) {
        return nullptr;
    }
}

void connect_port(LV2_Handle handle, uint32_t port, void *data) {
    static_cast<Plugin *>(handle)->ports[port] = static_cast<float *>(data);
}

void activate(LV2_Handle handle) { static_cast<Plugin *>(handle)->model.init(); }

// On the audio thread: it allocates nothing, and takes no lock.
void run(LV2_Handle handle, uint32_t count) {
    Plugin &plugin = *static_cast<Plugin *>(handle);
    const float gain = std::pow(10.0f, *plugin.ports[DRIVE] / 20);
    *plugin.ports[LATENCY] = AMP_LATENCY;
    for (uint32_t start = 0; start < count; start += AMP_UP_TO) {
        const uint32_t n = std::min<uint32_t>(count - start, AMP_UP_TO);
        float *output = plugin.ports[OUTPUT] + start;
        for (uint32_t i = 0; i < n; i++) plugin.driven[i] = gain * plugin.ports[INPUT][start + i];
        if (plugin.model.process(n, plugin.driven, output) != AMP_OK) {
            std::fill_n(output, n, 0.0f);
            plugin.model.init();
        }
    }
}

void cleanup(LV2_Handle handle) { delete static_cast<Plugin *>(handle); }

const LV2_Descriptor descriptor = {
    "urn:rillet:examples:amp", instantiate, connect_port, activate, run, nullptr, cleanup, nullptr,
};

}  // namespace

LV2_SYMBOL_EXPORT const LV2_Descriptor *lv2_descriptor(uint32_t index) { return index == 0 ? &descriptor : nullptr; }
