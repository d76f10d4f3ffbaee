public class Leaf {
    static volatile int sink;

    static void leaf() {
        for (long end = System.nanoTime() + 1_500_000_000L; System.nanoTime() < end;)
            for (int i = 0; i < 100_000; i++) sink = i;
    }

    static void caller_of_leaf() {
        leaf();
    }

    public static void main(String[] args) {
        caller_of_leaf();
    }
}
