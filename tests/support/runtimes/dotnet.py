"""The .NET adapter. SDKs are installed under TOOLS on first use.

Only the compiler and the SDK's libraries are run, never its command line, so nothing uses the
network.
"""

import collections
import functools
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from vm.guest import boot

from support.base import (
    TOOLS,
    WORKLOADS,
    run,
)
from support.recording import (
    count_samples,
    get_function_names,
    is_complete,
)
from support.runtimes.adapter import (
    CONTAINER,
    ONE_SLOW_CASE,
    Application,
    BlockedThread,
    BundleContents,
    Churn,
    Contract,
    FrameOrder,
    GeneratedFrame,
    NativeCalls,
    Scenarios,
    UnsupportedVersion,
    combine_cases,
    create_cases,
    create_directory,
    create_frame_accessors,
    implements,
    record_command,
    record_guest_command,
    record_running_process,
    select_samples,
)
from support.toolchains import (
    install_conda_packages,
)

DEFAULT_VERSION = 8
VERSIONS = create_cases([DEFAULT_VERSION], slow=[9, 10])
SOURCES = WORKLOADS / "dotnet"
ISOLATED_ENV = [
    "env",
    "DOTNET_CLI_TELEMETRY_OPTOUT=1",
    "DOTNET_EnableDiagnostics=0",
    "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1",
]
SPIN = "Oracle.Spin"
BACKTRACE_SCENARIOS = ("recursion", "calls", "library", "native")
SCENARIOS = (*BACKTRACE_SCENARIOS, "busy", "throwing")

# In each of these modes, no method is recompiled with other methods inlined into it.
FIRST_TIER = "DOTNET_TC_CallCountingDelayMs=ffffff"
MODES = {
    "first_tier": (FIRST_TIER,),
    "optimized": ("DOTNET_TieredCompilation=0",),
    "all_jit": (FIRST_TIER, "DOTNET_ReadyToRun=0", "DOTNET_EnableWriteXorExecute=0"),
}
VERSIONS_AND_MODES = combine_cases(VERSIONS, create_cases(MODES))

get_frames, get_names = create_frame_accessors("dotnet")


@dataclass(frozen=True)
class Sdk:
    version: int
    root: Path

    def find_path(self, pattern):
        [path] = self.root.glob(pattern)
        return path

    @property
    def framework(self):
        return self.find_path("shared/Microsoft.NETCore.App/*")

    @property
    def compiler(self):
        return self.find_path("sdk/*/Roslyn/bincore/csc.dll")

    def get_command(self, *argv, env=()):
        return [*ISOLATED_ENV, *env, self.root / "dotnet", *argv]

    def get_compiler_arguments(self, output, *sources_and_options):
        references = self.root.glob("packs/Microsoft.NETCore.App.Ref/*/ref/*/*.dll")
        options = ["-nologo", "-unsafe", "-optimize", "-codepage:65001", f"-out:{output}"]
        return [self.compiler, *options, *(f"-r:{r}" for r in references), *sources_and_options]

    def build_assembly(self, directory, name, *options):
        """Compiles NAME.cs of SOURCES to NAME.dll in `directory`."""
        output = directory / f"{name}.dll"
        run(
            *self.get_command(
                *self.get_compiler_arguments(output, SOURCES / f"{name}.cs", *options)
            )
        )
        framework = {"name": "Microsoft.NETCore.App", "version": f"{self.version}.0.0"}
        config = {"runtimeOptions": {"framework": framework}}
        output.with_suffix(".runtimeconfig.json").write_text(json.dumps(config))
        return output

    def publish_app(self, assembly, directory, *, self_contained, single_file):
        """Emulates `dotnet publish`, which would need NuGet packages. Returns the executable."""
        app, name = directory / "app", assembly.stem
        app.mkdir()
        shutil.copy(assembly, app)
        if self_contained:
            libraries = [*self.framework.glob("*.so"), self.find_path("host/fxr/*/libhostfxr.so")]
            for path in [*self.framework.glob("*.dll"), *([] if single_file else libraries)]:
                shutil.copy(path, app)
            (app / f"{name}.runtimeconfig.json").write_text('{"runtimeOptions": {}}')
        else:
            shutil.copy(assembly.with_suffix(".runtimeconfig.json"), app)

        host_model = shutil.copy(self.find_path("sdk/*/Microsoft.NET.HostModel.dll"), directory)
        host = "singlefilehost" if self_contained and single_file else "apphost"
        host = self.find_path(f"packs/Microsoft.NETCore.App.Host.*/*/runtimes/*/native/{host}")
        output = [directory / "single"] if single_file else []
        publisher = self.build_assembly(directory, "Publish", f"-r:{host_model}")
        run(*self.get_command(publisher, app, name, host, *output))
        return (output or [app])[0] / name

    def list_runtime_files(self):
        names = ["libcoreclr.so", "libclrjit.so", "libhostpolicy.so", "System.Private.CoreLib.dll"]
        paths = [self.framework / name for name in [*names, "System.Linq.dll"]]
        return [*paths, self.find_path("host/fxr/*/libhostfxr.so")]


def get_dotnet_sdk(version=DEFAULT_VERSION):
    prefix = install_conda_packages(TOOLS / "dotnet" / str(version), f"dotnet-sdk={version}")
    return Sdk(version, prefix / "lib" / "dotnet")


def create_csc_command(sdk, directory, iterations):
    """Returns a command that compiles 40 copies of Scenarios.cs, `iterations` times."""
    text = (SOURCES / "Scenarios.cs").read_text()
    usings, body = text.split("\npublic static", 1)
    for i in range(40):
        source = f"{usings}namespace Copy{i} {{ public static {body} }}"
        (directory / f"copy{i}.cs").write_text(source)
    arguments = sdk.get_compiler_arguments(
        directory / "out.dll", "-t:library", *directory.glob("copy*.cs")
    )
    return sdk.get_command(
        sdk.build_assembly(directory, "CompileLoop"), str(iterations), *arguments
    )


@functools.cache
def build_scenarios(version):
    sdk, directory = get_dotnet_sdk(version), create_directory()
    sdk.build_assembly(directory, "Plugin", "-t:library")
    return sdk.build_assembly(directory, "Scenarios")


def parse_traces(output):
    """Returns {thread name: set of the callers of the spin method}."""
    traces = collections.defaultdict(set)
    for line in output.splitlines():
        thread, *callers = line.split("\t")
        traces[thread].add(tuple(callers))
    return traces


def get_callers(sample):
    return tuple(get_names(sample)[1:])


def select_spin_samples(recording, thread):
    samples = [
        s
        for s in recording.samples
        if s["thread"] == thread and get_function_names(s)[:1] == [SPIN]
    ]
    assert count_samples(samples) >= 10
    return samples


def parse_scenario(recording, scenario):
    return Scenarios(
        recording=recording,
        samples=select_spin_samples(recording, scenario),
        backtraces=parse_traces(recording.stdout)[scenario],
        get_callers=get_callers,
        samples_every_backtrace=False,
    )


@functools.cache
def record_scenarios(version, env, millis=100, scenarios=SCENARIOS, launcher=()):
    sdk = get_dotnet_sdk(version)
    command = *launcher, *sdk.get_command(build_scenarios(version), millis, *scenarios, env=env)
    preload = sdk.list_runtime_files()
    return record_command(*command, frequency=1999, preload=preload, cwd=create_directory())


@implements(
    Contract.BACKTRACES, cases=combine_cases(VERSIONS_AND_MODES, create_cases(BACKTRACE_SCENARIOS))
)
def record_scenario(version, mode, scenario):
    return parse_scenario(record_scenarios(version, MODES[mode]), scenario)


@implements(Contract.BACKTRACES, cases=VERSIONS)
def record_dynamic_assembly(version):
    """A method of an assembly without a file is unsymbolized, and keeps its callers."""
    recording = record_scenarios(version, MODES["first_tier"], 100, ("built",))
    scenarios = parse_scenario(recording, "built")
    [(method, *callers)] = scenarios.backtraces
    assert method == "Built.Run"
    scenarios.backtraces = {(None, *callers)}
    return scenarios


GUEST_SCENARIOS = ["recursion", "library"]


@functools.cache
def record_guest_scenarios(kernel):
    sdk = get_dotnet_sdk()
    with boot(kernel) as guest:
        sdk.build_assembly(guest.shared, "Scenarios")
        # The shared directory does not support MAP_SHARED.
        guest.shell(f"cp {guest.shared}/Scenarios.* /run/tmp")
        command = sdk.get_command("/run/tmp/Scenarios.dll", 700, *GUEST_SCENARIOS, env=[FIRST_TIER])
        return record_guest_command(
            guest, *command, frequency=199, preload=sdk.list_runtime_files()
        )


@implements(Contract.BACKTRACES, cases=create_cases([], slow=[("6.1", s) for s in GUEST_SCENARIOS]))
def record_guest(kernel, scenario):
    return parse_scenario(record_guest_scenarios(kernel), scenario)


@implements(Contract.NATIVE_FRAMES, cases=VERSIONS_AND_MODES)
def record_pinvoke(version, mode):
    samples = record_scenario(version, mode, "native").complete_samples
    order = ["Scenarios.Compare", "qsort_r", "Scenarios.Native", "start_thread"]
    return NativeCalls(frame_orders=[FrameOrder(samples, order)])


@implements(Contract.CONTAINER, cases=ONE_SLOW_CASE)
def record_container():
    recording = record_scenarios(DEFAULT_VERSION, MODES["first_tier"], launcher=CONTAINER)
    return parse_scenario(recording, "library")


DEPLOYMENTS = {
    "self_contained": {"self_contained": True, "single_file": False},
    "self_contained_single_file": {"self_contained": True, "single_file": True},
    "single_file": {"self_contained": False, "single_file": True},
}
APP_SCENARIOS = ["calls", "main"]


@functools.cache
def record_deleted_app(version, deployment):
    sdk, directory = get_dotnet_sdk(version), create_directory()
    is_self_contained = DEPLOYMENTS[deployment]["self_contained"]
    app = sdk.publish_app(build_scenarios(version), directory, **DEPLOYMENTS[deployment])
    root = f"DOTNET_ROOT={directory / 'nonexistent' if is_self_contained else sdk.root}"
    patterns = "lib[ch]*.so", "System.Private.CoreLib.dll", "System.Linq.dll"
    preload = [app, *(path for pattern in patterns for path in app.parent.glob(pattern))]
    preload += [] if is_self_contained else sdk.list_runtime_files()
    command = *ISOLATED_ENV, root, FIRST_TIER, app, 150, *APP_SCENARIOS
    recording = record_command(*command, frequency=1999, preload=preload)
    shutil.rmtree(directory)
    return recording


@implements(
    Contract.DELETED_FILES,
    cases=combine_cases(VERSIONS, create_cases(DEPLOYMENTS), create_cases(APP_SCENARIOS)),
)
def record_published_app(version, deployment, scenario):
    return parse_scenario(record_deleted_app(version, deployment), scenario)


@implements(Contract.CHURN, cases=combine_cases(VERSIONS, create_cases(["Emit", "File", "Heap"])))
def record_churn(version, origin):
    """A method is emitted, or loaded from a file or the heap, and runs in a thread of its name."""
    frames = []
    for sample in filter(is_complete, record_scenarios(version, (), 150, ("churn",)).samples):
        thread, names = sample["thread"], get_function_names(sample)
        if re.fullmatch(rf"{origin}\d+", thread) and names[:1] == [SPIN] and names[1:2] != [None]:
            method = get_names(sample)[1].removeprefix("Plugin.")
            frames.append(GeneratedFrame(thread, method, [thread]))
    return Churn(frames=frames, min_frame_count=5)


@implements(Contract.APPLICATION, cases=VERSIONS)
def record_compiler(version):
    def is_symbolized(sample):
        """Allows unsymbolized frames only in native code."""
        objects = [frame["object"] for frame in sample["frames"] if not frame["function"]]
        return all(re.search(r"\.so|/dotnet$|kernel", path) for path in objects)

    sdk = get_dotnet_sdk(version)
    preload = [*sdk.list_runtime_files(), *sdk.compiler.parent.glob("*CodeAnalysis*.dll")]
    preload += sdk.framework.glob("*.so")
    command = create_csc_command(sdk, create_directory(), 3)
    samples = record_command(*command, frequency=499, preload=preload).samples
    return Application(
        samples=[sample for sample in samples if get_names(sample) or not is_complete(sample)],
        sample_count_above=199,
        is_symbolized=is_symbolized,
        expected_functions=["Microsoft.CodeAnalysis.CSharp.Binder.BindExpression"],
    )


@functools.cache
def record_running_scenario(version):
    sdk = get_dotnet_sdk(version)
    command = sdk.get_command(build_scenarios(version), 60000, "library", env=[FIRST_TIER])
    options = ["--frequency=999", "--off-cpu"]
    return record_running_process(*command, options=options, duration="1500ms", line_count=4)


@implements(Contract.OFF_CPU, cases=VERSIONS)
def record_join(version):
    samples = select_samples(record_running_scenario(version).off_cpu_samples, "Scenarios.Main")
    join = "System.Threading.Thread.Join"
    return [BlockedThread(samples, lambda s: is_complete(s) and join in get_names(s))]


@implements(Contract.UNSUPPORTED_VERSION, cases=create_cases([8], slow=[10]))
def record_patched_runtime(version):
    old, new, description = {
        8: (b"@(#)Version 8.", b"@(#)Version 7.", ".NET 7"),
        10: (b'"HeapList":40', b'"HeapList":48', ".NET 10 with another RangeSection"),
    }[version]
    image = (get_dotnet_sdk(version).framework / "libcoreclr.so").read_bytes()
    library = create_directory() / "patched"
    library.write_bytes(image.replace(old, new))
    recording = record_command("true", preload=[library])
    return UnsupportedVersion(recording, f"{description} is not supported")


@implements(Contract.BUNDLE_PRIVACY, cases=VERSIONS)
def record_assembly(version):
    """The secrets are a string literal, a field name and a parameter name."""
    sdk, assembly = get_dotnet_sdk(version), build_scenarios(version)
    command = sdk.get_command(assembly, 100, "calls")
    return BundleContents(
        recording=record_command(*command, preload=sdk.list_runtime_files()),
        program=assembly,
        symbol=b"Frameless",
        secrets=["recursion".encode("utf-16-le"), b"ThreadCpuClock", b"fromFile"],
        size_below=assembly.stat().st_size / 3,
    )
