// Usage: Scenarios LIBRARY MILLISECONDS SCENARIO...

import java.lang.invoke.MethodHandle;
import java.lang.invoke.MethodHandles;
import java.lang.invoke.MethodType;

public class Scenarios {
    static int recurse(int depth) {
        if (depth == 0) {
            Oracle.spin(2000);
            return 0;
        }
        if (depth % 7 == 0) {
            return recurseIndirectly(depth - 1) + 1;
        }
        return recurse(depth - 1) + 2;
    }

    static int recurseIndirectly(int depth) {
        return recurse(depth);
    }

    // ---- Many short calls of every kind, so that samples hit prologues, epilogues and stubs

    interface Shape {
        void draw(long a, double b, int c, int d, int e, int f, int g, int h);
    }

    static class Größe𝒳 implements Shape {
        public void draw(long a, double b, int c, int d, int e, int f, int g, int h) {
            描く();
        }

        synchronized void 描く() {
            Oracle.spin(3);
        }
    }

    static class Copier implements Shape {
        final long[] from = new long[200], to = new long[200];

        public void draw(long a, double b, int c, int d, int e, int f, int g, int h) {
            System.arraycopy(from, 0, to, 0, from.length - c);
            Oracle.spin(3);
        }
    }

    static final Shape[] SHAPES = {
        new Größe𝒳(), new Copier(), (a, b, c, d, e, f, g, h) -> Oracle.spin(3), Scenarios::handle
    };
    static final MethodHandle OUTER = findHandle("outer");

    static MethodHandle findHandle(String name) {
        try {
            MethodType type = MethodType.methodType(void.class);
            return MethodHandles.lookup().findStatic(Scenarios.class, name, type);
        } catch (ReflectiveOperationException e) {
            throw new IllegalStateException(e);
        }
    }

    static void handle(long a, double b, int c, int d, int e, int f, int g, int h) {
        try {
            OUTER.invokeExact();
        } catch (Throwable t) {
            throw new IllegalStateException(t);
        }
    }

    static void calls() {
        for (int i = 0; i < 40; i++) {
            SHAPES[i % SHAPES.length].draw(1, 2, 3, 4, 5, 6, 7, 8);
        }
    }

    // ---- Most of the time is in a stub

    static final long[] COPIED = new long[8192];

    static void copies() {
        System.arraycopy(COPIED, 0, COPIED, 4096, 4096 - (int) (Oracle.sink & 1));
    }

    // ---- Small methods, which both compilers inline

    static void outer() {
        inner();
    }

    static void inner() {
        Oracle.spin(100);
    }

    // ---- An expensive inlined method without a safepoint, followed by a cheap one with a call

    static long heavy(long x) {
        x = (x * x + 1) * (x ^ x >>> 29) * x;
        x = (x * x + 1) * (x ^ x >>> 29) * x;
        x = (x * x + 1) * (x ^ x >>> 29) * x;
        x = (x * x + 1) * (x ^ x >>> 29) * x;
        x = (x * x + 1) * (x ^ x >>> 29) * x;
        x = (x * x + 1) * (x ^ x >>> 29) * x;
        x = (x * x + 1) * (x ^ x >>> 29) * x;
        x = (x * x + 1) * (x ^ x >>> 29) * x;
        return x;
    }

    static void light(long x) {
        Oracle.spin(x == 42 ? 1 : 0);
    }

    static void siblings() {
        long x = Oracle.sink;
        for (int i = 0; i < 1000; i++) {
            x = heavy(x + i);
            light(x);
        }
    }

    // ---- JNI calls and callbacks

    static native void callNative(int depth);

    static void callBack(int depth) {
        if (depth > 0) {
            callNative(depth - 1);
        } else {
            Oracle.spin(1000);
        }
    }

    // ---- A compiled frame that is deoptimized while its callee runs

    static class Base {
        long getValue() {
            return 1;
        }
    }

    static class Late extends Base {
        long getValue() {
            return 2;
        }
    }

    static Base base = new Base();

    static long callSpeculatively(boolean last) {
        return base.getValue() + invalidateCaller(last) + base.getValue();
    }

    static native long invalidateCaller(boolean last);

    static void loadLate() throws ClassNotFoundException {
        Class.forName("Scenarios$Late");
        Oracle.repeat(millis, Scenarios::outer);
    }

    static void deoptimized() throws InterruptedException {
        Thread thread = new Thread(() -> {
            for (int i = 50000; i >= 0; i--) {
                callSpeculatively(i == 0);
            }
        }, "deoptimized");
        thread.start();
        thread.join();
    }

    static long millis;

    static void runScenario(String name) throws Exception {
        switch (name) {
            case "recursion":
                Oracle.runInThread(name, millis, () -> recurse(500));
                break;
            case "calls":
                Oracle.runInThread(name, millis, Scenarios::calls);
                break;
            case "inlined":
                Oracle.runInThread(name, millis, Scenarios::outer);
                break;
            case "siblings":
                Oracle.runInThread(name, millis, Scenarios::siblings);
                break;
            case "copies":
                Oracle.runInThread(name, millis, Scenarios::copies);
                break;
            case "native":
                Oracle.runInThread(name, millis, () -> callNative(2));
                break;
            case "deoptimized":
                deoptimized();
                break;
            case "unloaded":
                Churn.unload(millis);
                break;
            case "redefined":
                Churn.redefine(millis);
                break;
            default:
                throw new IllegalArgumentException(name);
        }
    }

    public static void main(String[] args) throws Exception {
        System.load(args[0]);
        millis = Long.parseLong(args[1]);
        for (int i = 2; i < args.length; i++) {
            runScenario(args[i]);
        }
    }
}
