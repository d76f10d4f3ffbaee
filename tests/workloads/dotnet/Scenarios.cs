// Usage: Scenarios MILLIS SCENARIO...
//
// Runs each scenario for MILLIS of CPU time in a thread named after it ("main" runs in the main thread). Prints the
// thread name and the runtime's StackTrace for each call of Oracle.Spin in the scenario's first iteration.
using System;
using System.Collections.Generic;
using System.Diagnostics;
using System.IO;
using System.Linq;
using System.Reflection;
using System.Reflection.Emit;
using System.Runtime.CompilerServices;
using System.Runtime.InteropServices;
using System.Runtime.Loader;
using System.Threading;
using static System.Runtime.CompilerServices.MethodImplOptions;

public static unsafe class Oracle
{
    const int ThreadCpuClock = 3;
    static volatile int sink;
    public static bool Tracing;

    [DllImport("libc")]
    static extern int clock_gettime(int clock, long* time);

    public static long GetCpuMillis()
    {
        long* time = stackalloc long[2];
        clock_gettime(ThreadCpuClock, time);
        return time[0] * 1000 + time[1] / 1000000;
    }

    static string GetName(Type type) =>
        (type.IsNested ? GetName(type.DeclaringType) + "." : type.Namespace == null ? "" : type.Namespace + ".")
        + type.Name;

    static string GetName(MethodBase method) =>
        method.DeclaringType == null ? method.Name : GetName(method.DeclaringType) + "." + method.Name;

    [MethodImpl(NoInlining)]
    public static int Spin()
    {
        if (Tracing)
        {
            // A P/Invoke declaration has no physical frame.
            var callers = new StackTrace(1).GetFrames().Select(frame => frame.GetMethod())
                .Where(method => !method.Attributes.HasFlag(MethodAttributes.PinvokeImpl)).Select(GetName);
            Console.WriteLine(Thread.CurrentThread.Name + "\t" + string.Join("\t", callers));
        }
        int sum = 0;
        for (int i = 0; i < 50000; i++)
            sum = sum * 31 + i;
        sink = sum;
        return 1;
    }
}

namespace Shop.Stock
{
    class Größe<T>
    {
        public struct Inner
        {
            [MethodImpl(NoInlining)]
            public int 描く<U>(U item) => Oracle.Spin() + 1;
        }
    }
}

interface IShape { int Area(int side); }

class Square : IShape
{
    [MethodImpl(NoInlining)]
    public int Area(int side) => side * side;
}

class Frameless : IShape
{
    [MethodImpl(NoInlining)]
    public int Area(int side) => Busy.Leaf(side) + 1;
}

// Spends its time in prologues, epilogues and stubs.
static class Busy
{
    static readonly IShape[] shapes = { new Square(), new Frameless() };
    static object lastObject;

    [MethodImpl(NoInlining)]
    public static int Leaf(int n) => n + 1;

    [MethodImpl(NoInlining)]
    static int SaveRegisters(int a, int b, int c, int d, object value)
    {
        lastObject = value;
        return shapes[a & 1].Area(a) + Leaf(b) * c + Leaf(c) * d + Leaf(d) * a * b;
    }

    [MethodImpl(NoInlining)]
    public static int Run()
    {
        int sum = 0;
        for (int i = 0; i < 5000; i++)
            sum += SaveRegisters(i, sum, i + 1, i + 2, shapes);
        return sum;
    }
}

static unsafe class Scenarios
{
    [DllImport("libc")]
    static extern void qsort(int* items, nint count, nint size, delegate* unmanaged<int*, int*, int> compare);

    [MethodImpl(NoInlining)]
    static int Recurse(int depth) => depth == 0 ? Oracle.Spin() + 1 : Recurse(depth - 1) + 1;

    [MethodImpl(NoInlining)]
    static int Allocating(int size)
    {
        Span<byte> bytes = stackalloc byte[size];
        return new Shop.Stock.Größe<string>.Inner().描く(size) + bytes[size / 2];
    }

    [MethodImpl(NoInlining)]
    static int Finally()
    {
        try
        {
            return Allocating(100) + 1;
        }
        finally
        {
            Allocating(9000);
        }
    }

    // The framework's generic code is ReadyToRun code at first.
    static int Library()
    {
        var words = new List<string> { "b", "a" };
        words.Sort((a, b) => Oracle.Spin() * string.CompareOrdinal(a, b));
        return words.Where(word => Oracle.Spin() > 0).Count() + new Lazy<string>(() => "" + Oracle.Spin()).Value.Length;
    }

    [UnmanagedCallersOnly]
    static int Compare(int* a, int* b) => Oracle.Spin() * (*a - *b);

    static int Native()
    {
        int* items = stackalloc int[] { 2, 1 };
        qsort(items, 2, sizeof(int), &Compare);
        return items[0];
    }

    // On-stack replacement moves the running loop to optimized code.
    [MethodImpl(NoInlining)]
    static int RunOsrLoop()
    {
        int sum = 0;
        for (int i = 0; i < 200000; i++)
            sum += i % 20000 == 19999 ? Oracle.Spin() : 0;
        return sum;
    }

    static void EmitBody(ILGenerator il)
    {
        il.Emit(OpCodes.Call, typeof(Oracle).GetMethod("Spin"));
        il.Emit(OpCodes.Ldc_I4_1);
        il.Emit(OpCodes.Add);
        il.Emit(OpCodes.Ret);
    }

    public static Func<int> Emit(string name)
    {
        var method = new DynamicMethod(name, typeof(int), null, typeof(Scenarios));
        EmitBody(method.GetILGenerator());
        return method.CreateDelegate<Func<int>>();
    }

    static readonly Lazy<Func<int>> built = new(() =>
    {
        var assembly = AssemblyBuilder.DefineDynamicAssembly(new("Built"), AssemblyBuilderAccess.Run);
        var type = assembly.DefineDynamicModule("Built").DefineType("Built");
        var method = type.DefineMethod("Run", MethodAttributes.Public | MethodAttributes.Static, typeof(int), null);
        EmitBody(method.GetILGenerator());
        return type.CreateType().GetMethod("Run").CreateDelegate<Func<int>>();
    });

    static readonly Lazy<Func<int>> emitted = new(() => Emit("emitted größe"));

    static int Throwing()
    {
        try
        {
            throw new InvalidOperationException();
        }
        catch (InvalidOperationException)
        {
            return Oracle.Spin() + 1;
        }
    }

    static readonly Dictionary<string, Func<int>> scenarios = new()
    {
        ["recursion"] = () => Recurse(500),
        ["calls"] = () => Finally() + emitted.Value() + RunOsrLoop(),
        ["library"] = Library,
        ["native"] = Native,
        ["busy"] = Busy.Run,
        ["throwing"] = Throwing,
        ["built"] = () => built.Value() + 1,
        ["churn"] = Churn.RunIteration,
    };

    static void RunScenario(Func<int> scenario, int millis)
    {
        Oracle.Tracing = true;
        for (long end = long.MaxValue; Oracle.GetCpuMillis() < end; Oracle.Tracing = false)
        {
            scenario();
            end = Math.Min(end, Oracle.GetCpuMillis() + millis);
        }
    }

    static void Main(string[] args)
    {
        Console.OutputEncoding = new System.Text.UTF8Encoding(false);
        foreach (string name in args[1..])
        {
            if (name == "main")
            {
                File.WriteAllText("/proc/self/comm", Thread.CurrentThread.Name = name);
                RunScenario(Library, int.Parse(args[0]));
                continue;
            }
            var thread = new Thread(() => RunScenario(scenarios[name], int.Parse(args[0]))) { Name = name };
            thread.Start();
            thread.Join();
        }
    }
}

// Generates and frees code, so that addresses are reused. Each generated method runs in a thread
// that has the name of the method.
static class Churn
{
    static int generation;

    static void RunInThread(string name, Action work)
    {
        var thread = new Thread(() => { for (int i = 0; i < 50; i++) work(); }) { Name = name };
        thread.Start();
        thread.Join();
    }

    [MethodImpl(NoInlining)]
    static void RunDynamicMethod(string name)
    {
        var work = Scenarios.Emit(name);
        RunInThread(name, () => work());
    }

    // Loads a copy of Plugin.dll whose method is renamed to `name`, which must have 8 bytes.
    [MethodImpl(NoInlining)]
    static void RunPlugin(string name, bool fromFile)
    {
        byte[] bytes = File.ReadAllBytes(Path.Combine(AppContext.BaseDirectory, "Plugin.dll"));
        System.Text.Encoding.UTF8.GetBytes(name).CopyTo(bytes, bytes.AsSpan().IndexOf("Name0000"u8));
        var context = new AssemblyLoadContext(name, isCollectible: true);
        string path = Path.GetFullPath(name + ".dll");
        if (fromFile)
            File.WriteAllBytes(path, bytes);
        var assembly = fromFile ? context.LoadFromAssemblyPath(path) : context.LoadFromStream(new MemoryStream(bytes));
        var work = assembly.GetType("Plugin").GetMethod(name).CreateDelegate<Func<Func<int>, int>>();
        RunInThread(name, () => work(Oracle.Spin));
        context.Unload();
    }

    public static int RunIteration()
    {
        Oracle.Tracing = false;
        RunDynamicMethod($"Emit{generation++:0000}");
        RunPlugin($"File{generation++:0000}", true);
        RunPlugin($"Heap{generation++:0000}", false);
        for (int i = 0; i < 3; i++)
        {
            GC.Collect();
            GC.WaitForPendingFinalizers();
        }
        return generation;
    }
}
