// Usage: Publish DIRECTORY NAME HOST [OUTPUT]
//
// Creates an app host for NAME.dll in DIRECTORY. With OUTPUT, bundles DIRECTORY into a single-file app there.
using System;
using System.IO;
using System.Linq;
using System.Runtime.InteropServices;
using Microsoft.NET.HostModel.AppHost;
using Microsoft.NET.HostModel.Bundle;

string directory = args[0], name = args[1];
HostWriter.CreateAppHost(args[2], Path.Combine(directory, name), name + ".dll");
if (args.Length > 3)
    new Bundler(name, args[3], BundleOptions.None, OSPlatform.Linux, Architecture.X64, Environment.Version)
        .GenerateBundle(Directory.GetFiles(directory).Select(path => new FileSpec(path, Path.GetFileName(path))).ToList());
