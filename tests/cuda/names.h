/* Shortens kernels' names for the reports of the stand-in and of gpu-trace. */
#pragma once

#include <cstring>
#include <string>

/* Removes `void` return types, anonymous namespaces and parameter lists from a demangled name. */
inline std::string short_kernel_name(const std::string &demangled)
{
    std::string name;
    int depth = 0;
    for (char each : demangled) {
        depth += each == '(';
        bool starts_name = name.empty() || name.back() == ' ' || name.back() == '<';
        if (depth == 0 && !(each == ':' && starts_name))
            name += each;
        depth -= each == ')';
    }
    for (size_t at; (at = name.find("void ")) != std::string::npos;)
        name.erase(at, strlen("void "));
    for (size_t at; (at = name.find("_INTERNAL_")) != std::string::npos;) /* nvcc's namespace for static functions */
        name.erase(at, name.find("::", at) + strlen("::") - at);
    return name;
}
